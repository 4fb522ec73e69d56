apiVersion: v1
kind: ServiceAccount
metadata: {name: ingress-nginx}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: ingress-nginx}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [get]}
  - apiGroups: ["", discovery.k8s.io, networking.k8s.io]
    resources: [services, endpointslices, ingresses, ingressclasses, configmaps]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: ingress-nginx}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ingress-nginx}
subjects: [{kind: ServiceAccount, name: ingress-nginx, namespace: {{ .Release.Namespace }}}]
