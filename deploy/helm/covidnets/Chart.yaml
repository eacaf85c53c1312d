apiVersion: v2
name: covidnets
description: Replicas of the covidnets chest-CT classifier on NVIDIA Triton
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
