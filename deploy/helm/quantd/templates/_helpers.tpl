{{/* Short enough for the longest suffix. */}}
{{- define "quantd.name" -}}
{{- ternary .Release.Name (printf "%s-quantd" .Release.Name) (contains "quantd" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "quantd.selector" -}}
app.kubernetes.io/name: quantd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "quantd.labels" -}}
{{ include "quantd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Empty if calls need no token. */}}
{{- define "quantd.tokenSecret" -}}
{{- if and .Values.auth.secretName .Values.auth.tokens }}
{{- fail "set auth.secretName or auth.tokens, not both" }}
{{- end }}
{{- .Values.auth.secretName | default (ternary "" (printf "%s-tokens" (include "quantd.name" .)) (empty .Values.auth.tokens)) -}}
{{- end }}

{{/* Volume names, and the Secrets behind them. */}}
{{- define "quantd.secrets" -}}
{{- if and .Values.tls.clientCaSecretName (not .Values.tls.secretName) }}
{{- fail "tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- range $volume, $secret := dict "tls" .Values.tls.secretName "client-ca" .Values.tls.clientCaSecretName "auth" (include "quantd.tokenSecret" .) }}
{{- if $secret }}
{{ $volume }}: {{ $secret | quote }}
{{- end }}
{{- end }}
{{- end }}
