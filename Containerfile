# The image of a fleet's pod. Sandboxes see its /usr read-only, so add what they need to it:
#   docker build -f Containerfile --build-arg PACKAGES="python3-pandas golang" -t bulkhead .

FROM docker.io/library/rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release -p bulkhead

FROM docker.io/library/debian:trixie-slim
ARG PACKAGES=""
# The chart's readiness probe needs curl.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl file git jq less nodejs npm openssh-client procps \
        python-is-python3 python3 python3-pip python3-venv ripgrep tzdata unzip xz-utils $PACKAGES \
    && rm -rf /var/lib/apt/lists/* /usr/lib/python3*/EXTERNALLY-MANAGED \
    && useradd --uid 1000 --user-group --home-dir /var/lib/bulkhead bulkhead \
    && install -d -o bulkhead -g bulkhead -m 700 /var/lib/bulkhead
COPY --from=build /source/target/release/bulkhead /usr/local/bin/
USER 1000:1000
ENV BULKHEAD_HOME=/var/lib/bulkhead/state
# An overlay cannot keep its changes on the container's own overlay.
VOLUME /var/lib/bulkhead
EXPOSE 8700
ENTRYPOINT ["bulkhead"]
CMD ["serve", "--listen", "0.0.0.0:8700"]
