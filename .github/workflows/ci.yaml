name: CI
on:
  push:
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0, persist-credentials: false}
      - name: Allow the lab's user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  platforms:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: apt-get update -qq && apt-get install -y -qq ca-certificates git python3
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: git config --global safe.directory "$PWD" && tests/ffi/run

  # The only job with ingress-nginx's published image and chart.
  smoke:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      IMAGE: endpointsync:smoke
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: azure/setup-helm@v5
        with: {version: v4.2.0}
      - uses: helm/kind-action@v1.14.0
        with:
          version: v0.33.0 # kind supports only the node images in its release's notes
          node_image: kindest/node:v1.34.11@sha256:44e222ee2132dab25ff87301682f89eb82c7880ea3a1bf543bfe9708fd08d67d
          kubectl_version: v1.34.0
          cluster_name: smoke
          kubeconfig: ${{ runner.temp }}/kubeconfig
      - run: docker build --build-arg "COMMIT=$GITHUB_SHA" -t "$IMAGE" .
      - run: kind load docker-image --name smoke "$IMAGE"
      - run: helm repo add ingress-nginx https://kubernetes.github.io/ingress-nginx
      - run: python3 -m tests.smoke --kubeconfig "$RUNNER_TEMP/kubeconfig" --image "$IMAGE"

  past-faults:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Allow the lab's user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tests/setup
      - run: .venv/bin/python -m tests.faults

  build:
    if: github.event_name == 'push' && startsWith(github.ref, 'refs/tags/v')
    needs: [test, platforms, smoke]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: tests/setup buildah qemu-user-static
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(python3 -c 'from release.version import RELEASE; print(RELEASE)')"
      - name: Build
        run: |
          release/build "ghcr.io/${GITHUB_REPOSITORY,,}" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist, if-no-files-found: error}

  # Every step of a job can get that job's permissions. So the job that may write has no checkout,
  # and runs nothing of the build or of its dependencies.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write # for the release's files
      packages: write
      id-token: write # cosign signs as this workflow, with no key to keep
    steps:
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist}
      - uses: sigstore/cosign-installer@v4.1.2 # it has no tag v4
      - name: Push, sign and release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          version=${GITHUB_REF_NAME#v}
          skopeo login -u "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          cosign login -u "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          skopeo copy --all --preserve-digests --digestfile digest \
            "oci-archive:dist/endpointsync-$version-image.tar" "docker://$repository:$version"
          cosign sign --yes --recursive "$repository@$(cat digest)"
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag \
            --notes "The image is \`$repository:$version@$(cat digest)\`. CHANGELOG.md has the steps to upgrade."
