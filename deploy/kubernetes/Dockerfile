# The daemon, the CLI and the agent. The context is a folder with the .deb:
#   docker build -f deploy/kubernetes/Dockerfile -t REGISTRY/ndtrace:0.1.0 build
ARG BASE=debian:12-slim
FROM $BASE
RUN --mount=type=bind,target=/context dpkg --install /context/ndtrace_*.deb
ENTRYPOINT ["ndtraced"]
