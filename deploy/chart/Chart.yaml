apiVersion: v2
name: latentgate
description: An OpenAI-compatible gateway, a worker pool for each model, and Redis between them
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
