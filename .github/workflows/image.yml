# One image's way to a release: build, stage, probe on GPUs, promote. Only a digest passes between the jobs.
name: Image

on:
  workflow_call:
    inputs:
      name:
        type: string
        required: true
      platforms:
        type: string
        required: true
      runners:
        description: A JSON list that holds the labels of each GPU runner.
        type: string
        required: true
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
  packages: write

env:
  NAME: ${{ inputs.name }}

jobs:
  stage:
    runs-on: ${{ vars.BUILD_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    outputs:
      candidate: ${{ steps.stage.outputs.candidate }}
      unchanged: ${{ steps.stage.outputs.unchanged }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.revision }}
          persist-credentials: false
          # An unchanged image keeps its provenance only if the commit that it names is here.
          fetch-depth: 0
      # A hosted runner promises only 14 GB, and a framework image needs more. These toolchains are not used.
      - name: Free disk space
        if: runner.environment == 'github-hosted'
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /usr/share/swift \
            /opt/hostedtoolcache/CodeQL
          df -h .
      - if: inputs.platforms != 'linux/amd64'
        uses: docker/setup-qemu-action@v4
      - uses: ./.github/actions/registry
      - id: stage
        name: Build from the last release, probe without a GPU, and stage
        env:
          REFRESH: ${{ inputs.refresh-os && 'yes' || '' }}
        run: |
          options=(--no-load --cache-from "$IMGBUILD_REPOSITORY" ${REFRESH:+--refresh-os})
          if [ -f cosign.pub ]; then options+=(--cache-key cosign.pub); fi
          candidate=$(./imgbuild publish "$NAME" --build --locked --stage "${options[@]}")
          echo "candidate=$candidate" >> "$GITHUB_OUTPUT"
          # An image that is already the release needs no GPU. Promoting it moves no tag.
          released=$(./imgbuild verify "$NAME" --json | jq -r .digest || true)
          if [ "${candidate#*@}" = "$released" ]; then echo "unchanged=true" >> "$GITHUB_OUTPUT"; fi

  probe:
    needs: stage
    # With that variable, the next job has the image probed on a cluster instead.
    if: vars.PROBE_ON == '' && !needs.stage.outputs.unchanged
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(inputs.runners) }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.revision }}
          persist-credentials: false
      - uses: ./.github/actions/registry
      - env:
          CANDIDATE: ${{ needs.stage.outputs.candidate }}
        run: ./imgbuild probe "$CANDIDATE" --require-gpu --rm

  promote:
    needs: [stage, probe]
    if: ${{ !cancelled() && !failure() }}
    runs-on: ${{ vars.PROBE_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ inputs.revision }}
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/registry
      - name: Promote, signed if there is a key
        env:
          CANDIDATE: ${{ needs.stage.outputs.candidate }}
          COSIGN_KEY: env://COSIGN_PRIVATE_KEY
          COSIGN_PRIVATE_KEY: ${{ secrets.COSIGN_PRIVATE_KEY }}
          COSIGN_PASSWORD: ${{ secrets.COSIGN_PASSWORD }}
          PROBE_ON: ${{ vars.PROBE_ON }}
          PROBE_OPTIONS: ${{ vars.PROBE_OPTIONS }}
          KUBECONFIG_DATA: ${{ secrets.KUBECONFIG_DATA }}
        run: |
          if [ -n "$KUBECONFIG_DATA" ]; then
            KUBECONFIG=$(mktemp "$RUNNER_TEMP/kubeconfig.XXXXXX")
            printf '%s\n' "$KUBECONFIG_DATA" > "$KUBECONFIG"
            export KUBECONFIG
          fi
          read -ra options <<< "${PROBE_ON:+--on=$PROBE_ON $PROBE_OPTIONS}"
          ./imgbuild publish "$NAME" --candidate "$CANDIDATE" "${options[@]}" ${COSIGN_PRIVATE_KEY:+--sign}
