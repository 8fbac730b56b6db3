# Debian 12 or later, or Ubuntu 22.04 or later. The image gets its libraries and CA roots from here.
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS build
COPY scripts/common.sh /src/scripts/
RUN ["bash", "-ec", "source /src/scripts/common.sh; install_packages \"${build_packages[@]}\""]
COPY . /src
RUN meson setup /build /src -Ddebug=false \
    && ninja -C /build registry/cli/stowage \
    && /src/deploy/image-root /build/registry/cli/stowage /image

FROM scratch
LABEL org.opencontainers.image.title="Stowage" \
      org.opencontainers.image.description="OCI pull-through cache and local registry" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /image /
# The data folder is where registry:2 has it. STATE_DIRECTORY gives only the default, so a config
# file and the variables of either registry can still move it.
ENV PATH=/usr/bin STATE_DIRECTORY=/var/lib/registry
VOLUME /var/lib/registry
USER 65532:65532
EXPOSE 5000
HEALTHCHECK --interval=15s --timeout=5s --start-period=1m CMD ["stowage", "health"]
ENTRYPOINT ["stowage"]
CMD ["serve"]
