apiVersion: v1
kind: Service
metadata:
  name: {{ include "covidnets.name" . }}
  labels: {{- include "covidnets.labels" . | nindent 4 }}
spec:
  selector: {{- include "covidnets.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, appProtocol: grpc}
    {{- if not .Values.tls.secret }}
    - {name: http, port: 8000}
    {{- end }}
---
# A gRPC connection stays with one pod. This name resolves to all of them, and the client spreads its requests.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "covidnets.name" . }}-replicas
  labels: {{- include "covidnets.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "covidnets.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, appProtocol: grpc}
