# From the top of the checkout: docker build -f deploy/Dockerfile -t softsense .
FROM python:3.15-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY softsense /source/softsense
RUN python -m venv /opt/softsense \
    && /opt/softsense/bin/pip install --no-cache-dir "/source[mqtt,opcua,sql]" "psycopg[binary]"

FROM python:3.15-slim
COPY --from=build /opt/softsense /opt/softsense
RUN useradd --system --uid 10001 --home-dir /var/lib/softsense softsense && install -d -o softsense /var/lib/softsense
ENV PATH=/opt/softsense/bin:$PATH
# The engine is compiled at its first use, for the processor that runs it, and is then kept in the volume.
ENV NUMBA_CACHE_DIR=/var/lib/softsense/compiled
USER softsense
VOLUME /var/lib/softsense
ENTRYPOINT ["softsense"]
CMD ["run", "/etc/softsense/plant.toml"]
