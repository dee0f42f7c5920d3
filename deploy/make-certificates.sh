#!/usr/bin/env bash
# Makes a cluster's certificate authority in FOLDER, unless it is there already, and a key and certificate for each NAME.
# Copy FOLDER/NAME to that node, and give it to `ndtraced --certificates`. FOLDER/ca.key belongs on no node.
# Usage: [DAYS=825] deploy/make-certificates.sh FOLDER NAME...
set -euo pipefail

if (($# < 2)); then
  echo "usage: [DAYS=825] $0 FOLDER NAME..." >&2
  exit 2
fi
folder=$1
shift
for name in "$@"; do
  if [[ ! $name =~ ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$ || $name == ca.key || $name == ca.crt ]]; then
    echo "$0: '$name' is no host name; for a range, write gpu{01..64} or \$(scontrol show hostnames 'gpu[01-64]')" >&2
    exit 2
  fi
done

umask 077
mkdir -p -- "$folder"
cd -- "$folder"

# certify KEY CERTIFICATE OPTION...
certify() {
  local said
  said=$(openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
    -keyout "$1" -out "$2" "${@:3}" 2>&1) || {
    echo "$0: cannot make $folder/$2: $said" >&2
    exit 1
  }
}

if [[ ! -e ca.crt && ! -e ca.key ]]; then
  certify ca.key ca.crt -days 3650 -subj "/CN=ndtrace cluster $(openssl rand -hex 4)" \
    -addext basicConstraints=critical,CA:true,pathlen:0 -addext keyUsage=critical,keyCertSign
fi
for name in "$@"; do
  mkdir -p "$name"
  # Daemons know each other by the name ndtrace-peer, so that a certificate holds at any address.
  certify "$name/node.key" "$name/node.crt" -CA ca.crt -CAkey ca.key -days "${DAYS:-825}" -subj "/CN=$name" \
    -addext basicConstraints=critical,CA:false -addext keyUsage=critical,digitalSignature \
    -addext extendedKeyUsage=serverAuth,clientAuth -addext subjectAltName=DNS:ndtrace-peer
  cp ca.crt "$name/ca.crt"
done
echo "Made certificates for $# node(s) in $folder."
