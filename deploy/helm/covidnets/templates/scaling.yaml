apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "covidnets.name" . }}
  labels: {{- include "covidnets.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "covidnets.labels" . | nindent 6 }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "covidnets.name" . }}
  labels: {{- include "covidnets.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "covidnets.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: covidnets_queue_seconds}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.queueSeconds | quote }}}
{{- end }}
