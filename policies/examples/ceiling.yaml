# yaml-language-server: $schema=../policy.schema.json
# For `postern up --ceiling`: what no sandbox may do, whatever its own policy says.
# A ceiling grants nothing. Traffic needs both it and the sandbox's policy.
default: allow # a ceiling must state its default

allow:
  # Without this, no policy could open any internal address.
  - host: "*.corp.example.com:443,5432"
    internal: true

deny:
  - name: no mail
    host: 0.0.0.0/0:25,465,587
  - name: no mail over IPv6
    host: "[::/0]:25,465,587"
  - paste.example.net
  - "*.paste.example.net"
  - name: no gists
    host: api.github.com:443
    methods: [POST, PATCH]
    paths: ["/gists/**"]

limits:
  bandwidth: 100M
  connections: 512

tests:
  - allow: https://example.com/
  - {allow: "tcp://warehouse.corp.example.com:5432", address: 10.1.2.3}
  - {deny: "tcp://mail.example.com:25", address: 198.51.100.25}
  - deny: "[2001:db8::25]:587"
  - deny: https://raw.paste.example.net/
  - deny: POST https://api.github.com/gists
  - deny: 10.1.2.3:22
