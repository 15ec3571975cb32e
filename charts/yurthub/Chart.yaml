apiVersion: v2
name: yurthub
description: The cloud's side of yurthub. It lets nodes join, signs their certificates and runs each pool's coordinator
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
