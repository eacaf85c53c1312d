{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- $ready := dict "tls" .Values.tls.secret "path" "/v2/models/covidnets/ready" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "covidnets.name" . }}
  labels: {{- include "covidnets.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- $spare := not (include "covidnets.gpu" .) }}
    {{- $default := dict "maxSurge" (ternary 1 0 $spare) "maxUnavailable" (ternary 0 1 $spare) }}
    rollingUpdate: {{ toJson (.Values.rollingUpdate | default $default) }}
  selector:
    matchLabels: {{- include "covidnets.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "covidnets.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # Builds the engines for this node, and holds them to the parity gate.
        - name: export
          args:
            - export
            {{- if .Values.checkpoints.claim }}
            - {{ printf "/checkpoints/%s" .Values.checkpoints.path | quote }}
            {{- end }}
          {{- include "covidnets.container" . | nindent 10 }}
      containers:
        - name: covidnets
          args:
            - serve
            - --host=0.0.0.0
            - --metrics-host=0.0.0.0
            {{- if .Values.tls.secret }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            {{- end }}
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/tls/ca.crt
            {{- end }}
          {{- include "covidnets.container" . | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe:
            {{- include "covidnets.probe" $ready | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            {{- include "covidnets.probe" $ready | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 1
          # Patient, because `covidnets serve` restarts a crashed Triton itself.
          livenessProbe:
            {{- include "covidnets.probe" (dict "tls" .Values.tls.secret "path" "/v2/health/live") | nindent 12 }}
            periodSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Lets the services forget this pod before it stops taking requests.
            preStop:
              sleep: {seconds: 5}
      volumes:
        - {name: engines, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.sharedMemory }}}
        {{- if .Values.checkpoints.claim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ .Values.checkpoints.claim | quote }}, readOnly: true}
        {{- end }}
        {{- if .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ .Values.tls.secret | quote }}}
        {{- end }}
