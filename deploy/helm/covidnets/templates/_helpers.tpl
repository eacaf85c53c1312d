{{- define "covidnets.name" -}}
{{ ternary .Release.Name (printf "%s-covidnets" .Release.Name) (contains "covidnets" .Release.Name) | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "covidnets.labels" -}}
app.kubernetes.io/name: covidnets
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Not empty if the pod asks for a whole, shared or partitioned GPU. */}}
{{- define "covidnets.gpu" -}}
{{- range $name, $count := .Values.resources.limits }}
{{- if and (hasPrefix "nvidia.com/" $name) (int $count) }}true{{ end }}
{{- end }}
{{- end }}

{{/* With TLS, the HTTP port listens on the pod's loopback only, out of the kubelet's reach. */}}
{{- define "covidnets.probe" -}}
{{- if .tls -}}
exec:
  command: [curl, -fs, "http://127.0.0.1:8000{{ .path }}"]
{{- else -}}
httpGet:
  path: {{ .path }}
  port: http
{{- end }}
timeoutSeconds: 3
{{- end }}

{{- define "covidnets.container" -}}
image: {{ printf "%s:%v" .Values.image.repository .Values.image.tag | quote }}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{- if not (include "covidnets.gpu" .) }}
{{- /* NVIDIA's image asks for all of a node's GPUs, whatever the pod has requested. */}}
env:
  - {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
volumeMounts:
  - {name: engines, mountPath: /var/cache/covidnets}
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.checkpoints.claim }}
  - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
  {{- end }}
  {{- if .Values.tls.secret }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
{{- end }}
