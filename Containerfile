# One image for the manager, the coordinators, the gateway and nfd-agent. `make release` builds it for amd64 and arm64.
ARG BASE=python:3.11-slim

# This stage runs on the machine that builds, whatever the image is for, so no emulator is needed.
FROM --platform=$BUILDPLATFORM ${BASE} AS build
ARG TARGETARCH
WORKDIR /source
# Wheels only: the base has no compiler, and every dependency has one for amd64 and arm64.
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
COPY requirements requirements
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip install --require-hashes --requirement requirements/build.txt \
    && python3 -m venv --without-pip /opt/yurthub \
    && machine=$(echo "${TARGETARCH:-$(uname -m)}" | sed 's/amd64/x86_64/; s/arm64/aarch64/') \
    && /opt/build/bin/pip install --no-deps --require-hashes --requirement requirements/runtime.txt \
        --target /opt/yurthub/lib/python3.*/site-packages \
        $(for tag in manylinux2014 $(seq -f manylinux_2_%g 17 28); do echo "--platform=${tag}_$machine"; done)
COPY pyproject.toml README.md LICENSE ./
COPY kubewire kubewire
COPY poolapi poolapi
COPY coordinator coordinator
COPY yurthub yurthub
COPY nfd_agent nfd_agent
RUN /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /opt/build/wheel . \
    && /opt/build/bin/pip --python /opt/yurthub/bin/python install --no-deps /opt/build/wheel/*.whl

FROM ${BASE}
COPY --from=build /opt/yurthub /opt/yurthub
ENV PATH=/opt/yurthub/bin:$PATH
USER 65532:65532
ENTRYPOINT ["pool-coordinator"]
CMD ["--help"]
