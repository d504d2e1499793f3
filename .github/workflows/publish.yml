# Releases the images that a push has changed. docs/ci.md says how to turn this on.
name: Publish

on:
  push:
    branches: [main]
  workflow_dispatch:
  workflow_call:
    inputs:
      revision:
        type: string
        required: true
      refresh-os:
        type: boolean
        default: false
    secrets:
      COSIGN_PRIVATE_KEY:
        required: false
      COSIGN_PASSWORD:
        required: false
      KUBECONFIG_DATA:
        required: false

permissions:
  contents: read

jobs:
  plan:
    if: vars.PUBLISH == 'true'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      matrix: ${{ steps.matrix.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.revision || github.sha }}
          fetch-depth: 0
          persist-credentials: false
      - id: matrix
        env:
          # Empty, which means every image, unless this is an ordinary push.
          BEFORE: ${{ !github.event.forced && github.event.before || '' }}
          RUNNERS: ${{ vars.GPU_RUNNERS }}
        run: |
          matrix=$(./imgbuild matrix --changed-since "$BEFORE" --runners "$RUNNERS")
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  image:
    name: ${{ matrix.name }}
    needs: plan
    if: fromJSON(needs.plan.outputs.matrix).include[0]
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    # Keeps a slow, older run from moving the tag after a newer one.
    concurrency: release-${{ matrix.name }}
    permissions:
      contents: read
      packages: write
    uses: ./.github/workflows/image.yml
    with:
      name: ${{ matrix.name }}
      platforms: ${{ join(matrix.platforms, ' ') }}
      runners: ${{ toJSON(matrix.runners) }}
      revision: ${{ inputs.revision || github.sha }}
      refresh-os: ${{ inputs.refresh-os == true }}
    secrets: inherit
