{{- $name := include "bulkhead.name" . -}}
{{- $scheme := include "bulkhead.scheme" . -}}
{{- $anywhere := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- $image := .Values.image -}}
{{- $server := .Values.server -}}
{{- $store := .Values.store -}}
{{- $user := int .Values.security.runAsUser -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "bulkhead.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-pods
  # One pod that is not ready must not keep the others from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "bulkhead.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "bulkhead.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/policy: {{ sha256sum .Values.policy | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name | quote }}
      hostUsers: false
      # A Service called bulkhead would set variables that begin with BULKHEAD_.
      enableServiceLinks: false
      # After the drain, the server gives calls and half-made sandboxes ten seconds each.
      terminationGracePeriodSeconds: {{ add $server.drainSeconds 30 }}
      securityContext:
        runAsUser: {{ $user }}
        runAsGroup: {{ $user }}
        runAsNonRoot: {{ ne $user 0 }}
        fsGroup: {{ $user }}
        # Otherwise each start would change the mode of every sandbox's files.
        fsGroupChangePolicy: OnRootMismatch
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "bulkhead.selector" . | nindent 14 }}
        {{- end }}
      containers:
        - name: server
          image: "{{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ $image.pullPolicy }}
          command: [bulkhead]
          args:
            - serve
            - --listen={{ $anywhere }}:8700
            - --peer-listen={{ $anywhere }}:8701
            - --policy=/etc/bulkhead/policy/bulkhead.toml
            - --max-sandboxes={{ int $server.maxSandboxes }}
            - --drain-time={{ int $server.drainSeconds }}s
            {{- with $store.url }}
            - {{ printf "--store=%s" . | quote }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/bulkhead/tls/tls.crt
            - --tls-key=/etc/bulkhead/tls/tls.key
            {{- end }}
            {{- with include "bulkhead.domain" . }}
            - --domain={{ . }}
            {{- end }}
            {{- if $server.privatePorts }}
            - --private-ports
            {{- end }}
            {{- range $template, $reference := $server.templates }}
            - {{ printf "--template=%s=%s" $template $reference | quote }}
            {{- end }}
            {{- range $unit, $price := $server.prices }}
            - --price={{ $unit }}={{ $price }}
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: BULKHEAD_FLEET
              value: {{ $name | quote }}
            - name: BULKHEAD_POD
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: BULKHEAD_POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # The top of a volume belongs to root, and is open to the group.
            - name: BULKHEAD_HOME
              value: /var/lib/bulkhead/state
            {{- with $store.region }}
            - name: AWS_REGION
              value: {{ quote . }}
            {{- end }}
            {{- with $store.endpoint }}
            - name: AWS_ENDPOINT
              value: {{ quote . }}
            - name: AWS_ALLOW_HTTP
              value: {{ hasPrefix "http://" . | quote }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with append (.Values.secrets | default list) $store.secretName | compact }}
          envFrom:
            {{- range . }}
            - secretRef:
                name: {{ quote . }}
            {{- end }}
          {{- end }}
          ports:
            - {name: api, containerPort: 8700}
            - {name: peers, containerPort: 8701}
          # The server answers only once it has pulled its templates.
          startupProbe:
            httpGet: {path: /health, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          # A restart ends every sandbox's processes, so this one is slow to give up.
          livenessProbe:
            httpGet: {path: /health, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          # The kubelet drops the body of an HTTP probe, and puts a command's output in an event.
          readinessProbe:
            exec:
              command: [curl, --silent, --show-error, --fail-with-body, --insecure, --noproxy, "*", --max-time, "4", "{{ $scheme }}://127.0.0.1:8700/ready"]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            {{- include "bulkhead.resources" . | nindent 12 }}
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if eq $user 0 }}
              # The kernel asks this of root, before it maps root into a new user namespace.
              add: [SETFCAP]
              {{- end }}
            # The kernel mounts no fresh /proc for a sandbox while parts of this one are masked.
            procMount: Unmasked
            {{- range $key := list "seccompProfile" "appArmorProfile" "seLinuxOptions" }}
            {{- with get $.Values.security $key }}
            {{ $key }}: {{ toJson . }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/bulkhead}
            - {name: tmp, mountPath: /tmp}
            - {name: policy, mountPath: /etc/bulkhead/policy, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/bulkhead/tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: policy
          configMap:
            name: {{ $name }}-policy
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 0440
        {{- end }}
        {{- if not .Values.persistence.enabled }}
        - name: state
          emptyDir:
            sizeLimit: {{ .Values.persistence.size }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
  {{- end }}
