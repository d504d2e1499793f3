name: Use this repository's GHCR
description: Logs in until the job ends, and makes that registry imgbuild's default.

runs:
  using: composite
  steps:
    - uses: docker/login-action@v4
      with:
        registry: ghcr.io
        username: ${{ github.actor }}
        password: ${{ github.token }}
    # Registries take lower-case names only.
    - shell: bash
      run: echo "IMGBUILD_REPOSITORY=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
