# yaml-language-server: $schema=policy.schema.json
# The Hugging Face Hub and the hosts that hold its files, for downloads and uploads.
# Anyone can own a repository, so this is also a way to send data out.
default: deny

allow:
  - huggingface.co:443
  - "*.huggingface.co:443"
  - hf.co:443
  - "*.hf.co:443"
  # LFS uploads. With `methods` the gateway reads `Host`, which could name another bucket.
  - {host: "hf-hub-lfs-us-east-1.s3-accelerate.amazonaws.com:443", methods: [PUT]}

tests:
  - allow: https://huggingface.co/acme/model/resolve/main/config.json
  - allow: cas-bridge.xethub.hf.co:443
  - allow: POST https://huggingface.co/acme/model.git/info/lfs/objects/batch
  - allow: PUT https://hf-hub-lfs-us-east-1.s3-accelerate.amazonaws.com/repos/ab/cd/abcd
  - deny: PUT https://someone-else.s3-accelerate.amazonaws.com/loot
  - deny: https://acme-demo.hf.space/
  - deny: https://example.com/
