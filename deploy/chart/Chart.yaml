apiVersion: v2
name: latentgate
description: An OpenAI-compatible gateway, a worker pool for each model, and Redis between them
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
