apiVersion: v2
name: quantd
description: Quantizes, dequantizes and multiplies tensors on a GPU, over gRPC
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
