# The builder needs Rust, a C compiler and CA certificates.
ARG BUILDER=rust:1.95-slim-bookworm

FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
# The image gets the program, the libraries that it links to and the CA certificates.
RUN cargo install --locked --profile dist --path . --root /image/usr \
 && ldd /image/usr/bin/infralb | grep -o '/[^ ]*' | xargs cp --parents --target-directory /image \
 && cp --parents /etc/ssl/certs/ca-certificates.crt /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
EXPOSE 50051 8080
ENTRYPOINT ["/usr/bin/infralb"]
