# From the repository's root: docker build -f deploy/docker/Dockerfile -t torchd .
FROM mambaorg/micromamba:2 AS build
USER root
COPY . /source
RUN /source/run package /opt/torchd

FROM debian:12-slim
COPY --from=build /opt/torchd /opt/torchd
RUN useradd --uid 10001 --user-group --home-dir /var/lib/torchd --create-home torchd
USER 10001:10001
ENV PATH=/opt/torchd/bin:$PATH
ENV XDG_STATE_HOME=/var/lib
ENV TORCHD_GRPC=0.0.0.0:8001
ENV TORCHD_HTTP=0.0.0.0:8000
ENV TORCHD_METRICS=0.0.0.0:8002
EXPOSE 8000 8001 8002
# The image has no curl.
HEALTHCHECK --start-period=5m CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/${TORCHD_METRICS##*:} && printf 'GET /v2/health/ready HTTP/1.0\\r\\n\\r\\n' >&3 && head -n 1 <&3 | grep -q ' 200 '"]
ENTRYPOINT ["torchd"]
