apiVersion: v2
name: ndtrace
description: ndtrace's daemon on every node. Install it once in a cluster, since its folders on the nodes are fixed.
version: 0.1.0
appVersion: 0.1.0
