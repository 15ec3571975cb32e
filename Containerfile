# One image for the manager, the coordinators and nfd-agent:
#   podman build -t REGISTRY/yurthub:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY requirements requirements
COPY kubewire kubewire
COPY poolapi poolapi
COPY coordinator coordinator
COPY yurthub yurthub
COPY nfd_agent nfd_agent
# Wheels only: the base has no compiler, and every dependency has one for amd64 and arm64.
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip install --require-hashes --requirement requirements/build.txt \
    && /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /opt/build/wheel . \
    && python3 -m venv /opt/yurthub \
    && /opt/yurthub/bin/pip install --require-hashes --requirement requirements/runtime.txt \
    && /opt/yurthub/bin/pip install --no-deps /opt/build/wheel/*.whl \
    && /opt/yurthub/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/yurthub /opt/yurthub
ENV PATH=/opt/yurthub/bin:$PATH
USER 65532:65532
ENTRYPOINT ["pool-coordinator"]
CMD ["--help"]
