name: CI
on: [push, pull_request]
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

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [test, platforms]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write # for the release's files
      packages: write
      id-token: write # cosign signs as this workflow, with no key to keep
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: sigstore/cosign-installer@v3
      - run: tests/setup buildah qemu-user-static
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(python3 -c 'from release.version import RELEASE; print(RELEASE)')"
      - name: Build
        run: |
          echo "REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          release/build "ghcr.io/${GITHUB_REPOSITORY,,}" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Push and sign
        run: |
          image=$REPOSITORY:${GITHUB_REF_NAME#v}
          buildah login -u "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          cosign login -u "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          buildah manifest push --all --digestfile digest "$image" "docker://$image"
          cosign sign --yes --recursive "$REPOSITORY@$(cat digest)"
          cosign sign-blob --yes --bundle dist/SHA256SUMS.bundle dist/SHA256SUMS
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag \
            --notes "The image is \`$image@$(cat digest)\`. CHANGELOG.md has the steps to upgrade."
