# yaml-language-server: $schema=policy.schema.json
# The public internet. Internal addresses stay closed.
default: allow

tests:
  - allow: https://example.com/
  - allow: tcp://example.com:22
  - allow: udp://time.example.com:123
  - deny: 10.0.0.1:80
  - deny: 127.0.0.1:7070
  - deny: http://169.254.169.254/
  - {deny: "https://example.com/", address: 192.168.1.1}
