# yaml-language-server: $schema=policy.schema.json
# The Hugging Face Hub and the hosts that its downloads redirect to. Uploads pass too.
default: deny

allow:
  - huggingface.co:443
  - "*.huggingface.co:443"
  - hf.co:443
  - "*.hf.co:443"

tests:
  - allow: https://huggingface.co/acme/model/resolve/main/config.json
  - allow: cas-bridge.xethub.hf.co:443
  - deny: https://acme-demo.hf.space/
  - deny: https://example.com/
