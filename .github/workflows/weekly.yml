# Runs the tests that are too large for each push.
# Takes in the week's security updates: pins each base's current digest, then rebuilds every image's OS.
name: Weekly rebuild

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: weekly

jobs:
  extended:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    # The tests unpack Debian's packages and start container engines, as root. An engine's
    # overlay storage cannot lie on the container's own overlay, hence the volume.
    container:
      image: python:3.11-bookworm
      options: --privileged
      volumes: ["/mnt/scratch:/tmp"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: |
          chmod 1777 /tmp
          git config --global --add safe.directory "$PWD"
      - run: scripts/test --extended
      - name: Solve against today's releases
        if: ${{ !cancelled() }}
        env:
          IMGBUILD_TEST_INDEX: live
        run: scripts/test tests/solve -m heavy

  pin:
    if: vars.PUBLISH == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    outputs:
      revision: ${{ steps.commit.outputs.revision }}
    steps:
      - uses: actions/checkout@v5
      - name: Pin the bases
        env:
          # Fail, rather than leave a base unpinned, if its registry does not answer.
          IMGBUILD_BASE_SOURCE: pull
        run: |
          ./imgbuild lock --all --upgrade-package base
          ./imgbuild bake
      # A push with the workflow's own token starts no other workflow, so nothing is published twice.
      - id: commit
        run: |
          git add images contexts bake.hcl
          if ! git diff --cached --quiet; then
            git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
              commit -m 'Pin the current base images'
            git push
          fi
          echo "revision=$(git rev-parse HEAD)" >> "$GITHUB_OUTPUT"

  publish:
    needs: pin
    permissions:
      contents: read
      packages: write
    uses: ./.github/workflows/publish.yml
    with:
      revision: ${{ needs.pin.outputs.revision }}
      refresh-os: true
    secrets: inherit
