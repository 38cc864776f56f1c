# One replica of `tideover serve`. See docs/deployment.md.
FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE requirements-dev.txt /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/requirements-dev.txt "/source[postgres,otel]" \
    && rm -r /source \
    && useradd --create-home tideover
USER tideover
EXPOSE 4141
HEALTHCHECK --interval=5s CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:4141/healthz')"]
ENTRYPOINT ["tideover"]
CMD ["serve", "--host", "0.0.0.0"]
