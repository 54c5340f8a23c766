# yaml-language-server: $schema=../policy.schema.json
# The first step of a rollout: run the workload under this, then
#   postern policy learn SANDBOX > learned.yaml
default: deny
mode: observe # log what the default would deny, and let it pass

allow:
  - api.example.com

deny:
  - paste.example.net # deny rules hold in observe too, and internal addresses stay closed

tests:
  # Tests judge the policy as it will be once enforced.
  - allow: https://api.example.com/
  - deny: https://other.example.com/
  - deny: https://paste.example.net/
  - deny: 192.168.0.1:80
