# An image that serves a run. docs/live.md says how to build and start it.
FROM python:3.12-slim
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY . /source
RUN pip install --no-cache-dir "/source[serve]" && useradd --create-home --uid 1000 recx
USER recx
WORKDIR /data
ENV RECX_OFFLINE=1
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["recx"]
CMD ["serve", "live", "--events", "events.jsonl", "--host", "0.0.0.0"]
