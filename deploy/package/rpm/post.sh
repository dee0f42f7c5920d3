#!/bin/sh
# The argument is 1 on a first installation, and 2 on an upgrade.
getent passwd ndtrace >/dev/null ||
  useradd --system --user-group --no-create-home --home-dir /var/lib/ndtrace --shell /sbin/nologin ndtrace
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
  systemctl --quiet enable ndtraced.service || true
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || true
  # A service that the administrator has stopped stays so.
  if [ "$1" = 1 ]; then systemctl start ndtraced.service; else systemctl try-restart ndtraced.service; fi || true
fi
