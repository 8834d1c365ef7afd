# From the repository's root: docker build -f deploy/Dockerfile -t paramesh .
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p paramesh

FROM debian:bookworm-slim
# The certificates are for checkpoints in cloud storage, and elfutils is for `paramesh stacks`.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates elfutils \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /source/target/release/paramesh /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["paramesh"]
