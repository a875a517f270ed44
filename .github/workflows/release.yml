# A tag such as v0.1.0 releases the conda package, the Python client and the image.
# The image needs the variables IMAGE (with its registry) and REGISTRY_USER, and the secret
# REGISTRY_PASSWORD. The tests need 20 GB of disk; TEST_RUNNER names a larger runner.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ vars.TEST_RUNNER || 'ubuntu-24.04' }}
    container: debian:12 # .ci/run installs Debian's packages
    timeout-minutes: 120
    steps:
      - name: The image has a name
        env:
          IMAGE: ${{ vars.IMAGE }}
        run: test -n "$IMAGE"
      - run: apt-get update && apt-get install --yes ca-certificates curl git
      - uses: actions/checkout@v4
      - name: The tag is the version
        run: grep -F "project(torchd VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - run: .ci/run --all

  packages:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: ./run try-install
      - run: pipx run build --wheel --outdir dist client/python
      - run: tar --create --file dist/torchd-channel.tar --directory build/package linux-64 noarch
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/

  image:
    needs: [test, packages]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --file deploy/docker/Dockerfile --tag torchd .
      - name: It serves the example
        run: |
          docker run --detach --name torchd --health-interval 1s torchd /opt/torchd/share/torchd/example/digits
          timeout 120 sh -c 'until docker inspect torchd | grep -q "\"healthy\""; do sleep 1; done'
          docker exec torchd torchctl predict digits x=/opt/torchd/share/torchd/example/digits/sample.json
      - name: Push it
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login --username "$REGISTRY_USER" --password-stdin "${IMAGE%%/*}" <<<"$REGISTRY_PASSWORD"
          docker tag torchd "$IMAGE:${GITHUB_REF_NAME#v}"
          docker push "$IMAGE:${GITHUB_REF_NAME#v}"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: packages
          path: dist/
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
