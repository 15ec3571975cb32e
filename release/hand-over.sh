#!/bin/sh
# Copies this image's bundle into the node's folder $1, and then $REQUEST, for which yurthub-upgrade.path waits.
set -eu
cd "$1"
if [ -e request.json ]; then
  [ "$(cat request.json)" = "$REQUEST" ] && exit 0
  echo "an earlier upgrade has not ended; see \`systemctl status yurthub-upgrade.path yurthub-upgrade\`" >&2
  exit 1
fi
rm -rf bundle
cp -R /bundle/yurthub-* bundle || { rm -rf bundle; exit 1; }
printf %s "$REQUEST" > request.partial
sync -f .
mv request.partial request.json
sync .
