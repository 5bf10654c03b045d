{{/* A Kubernetes quantity, such as 500m or 1.5Gi, as a number. */}}
{{- define "latentgate.quantity" -}}
{{- $suffix := regexFind "[a-zA-Z]*$" (toString .) }}
{{- $powers := dict "m" -1 "" 0 "k" 1 "K" 1 "M" 2 "G" 3 "T" 4 "P" 5 "E" 6 }}
{{- $base := ternary 1024 1000 (hasSuffix "i" $suffix) }}
{{- $number := divf (trimSuffix $suffix (toString .)) $base }}
{{- range until (add (get $powers (trimSuffix "i" $suffix)) 1 | int) }}
{{- $number = mulf $number $base }}
{{- end }}
{{- $number }}
{{- end }}

{{/* Takes (list component values). A default request yields to a lower limit; a given one is refused. */}}
{{- define "latentgate.resources" -}}
{{- $resources := deepCopy ((last .).resources | default dict) }}
{{- $given := $resources.requests | default dict }}
{{- $requests := mergeOverwrite (deepCopy ((last .).defaultRequests | default dict)) $given }}
{{- range $name, $limit := $resources.limits }}
{{- $request := get $requests $name | default 0 }}
{{- $most := include "latentgate.quantity" $limit | float64 }}
{{- if gt (include "latentgate.quantity" $request | float64) $most }}
{{- if hasKey $given $name }}
{{- fail (printf "%s requests %v of %s, above its limit of %v" (first $) $request $name $limit) }}
{{- end }}
{{- $_ := set $requests $name $limit }}
{{- end }}
{{- end }}
{{- set $resources "requests" $requests | toJson }}
{{- end }}
