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
