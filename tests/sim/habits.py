"""What a seed's controller and operators may do. Each seed draws only some of these habits, because
a rare order of events comes up more often among few kinds of event than among all."""

HABITS = {
    "slow": "syncs take 5 to 40 s",
    "other-reloads": "the controller reloads for causes that are no edit of an Ingress",
    "late-posts": "a sync posts only after the new workers have started",
    "repeated-posts": "a sync posts the same backends again and again",
    "refused-posts": "a post outgrows the controller's dict, which loses the last one too",
    "slow-master": "the master takes 3 to 12 s to parse nginx.conf",
    "restarts": "the controller restarts, and nginx with it",
    "old-conf": "it does so often, and finds its old nginx.conf",
    "no-checksum": "a custom template has no checksum line",
    "hidden-flags": "a script hides the controller's flags from the sidecar",
    "many-faults": "faults follow each other closely, on the way to nginx and to the API server",
    "rejected": "operators write Ingresses that the controller rejects, and repair them",
    "snippet": "someone's broken snippet makes `nginx -t` fail",
    "configmap": "operators edit the ConfigMap, which the controller loads in two steps",
    "secrets": "operators replace a Secret that guards a server",
    "routes": "Ingresses share hosts, have wildcards or no host, and change their paths",
    "regex": "Ingresses turn regular expressions and rewrites on and off",
    "aliases": "Ingresses take other names, as aliases or as www twins",
    "canaries": "a canary comes, goes and changes its weight",
}
_CHANCES = {
    "slow": 0.6,
    "routes": 0.6,
    "many-faults": 0.2,
    "hidden-flags": 0.08,
    "no-checksum": 0.1,
}
_USUAL_CHANCE, _PLAIN_CHANCE = 0.3, 0.1


def draw(random):
    if random.random() < _PLAIN_CHANCE:
        return frozenset()
    return frozenset(h for h in HABITS if random.random() < _CHANCES.get(h, _USUAL_CHANCE))
