#!/bin/sh
# Runs one of the bundle's commands with the bundle's Python, wherever the bundle lies.
set -eu
refuse() {
  echo "${0##*/}: $1" >&2
  exit 2
}
# Python would fail with a message that names neither cause.
[ "$(uname -m)" = @MACHINE@ ] || refuse "this bundle is built for @MACHINE@, and this machine is $(uname -m)"
libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || libc=
minor=${libc#glibc 2.}
[ "${minor%%.*}" -ge @GLIBC_MINOR@ ] 2>/dev/null || refuse "this needs glibc 2.@GLIBC_MINOR@ or later, and finds ${libc:-none}"
YURTHUB_BUNDLE=$(dirname "$(dirname "$(readlink -f "$0")")")
# This OpenSSL would otherwise look for these where it was built.
export YURTHUB_BUNDLE OPENSSL_CONF=/dev/null OPENSSL_MODULES="$YURTHUB_BUNDLE/python/lib/ossl-modules"
export SSL_CERT_DIR="${SSL_CERT_DIR:-/etc/ssl/certs}"
for each in /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem /etc/ssl/certs/ca-certificates.crt; do
  [ -e "$each" ] && break
done
export SSL_CERT_FILE="${SSL_CERT_FILE:-$each}"
exec "$YURTHUB_BUNDLE/python/bin/python3" -I -B -m @PACKAGE@ "$@"
