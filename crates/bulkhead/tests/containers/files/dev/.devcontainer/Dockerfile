ARG ID=1500
FROM debian AS base
ARG ID
RUN useradd --non-unique -m -u "$ID" \
    -s /bin/sh agent
USER agent

FROM base
CMD ["agent"]
