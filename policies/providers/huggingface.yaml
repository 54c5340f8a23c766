# Downloads from the Hugging Face Hub, and inference through its router. No uploads.
default: deny

parameters:
  secret: huggingface

allow:
  # Not all of /api: a GET of xet-write-token issues a token that can upload.
  - name: huggingface reads
    host: huggingface.co:443
    methods: [GET, HEAD]
    paths:
      - /api/whoami-v2
      - /api/resolve-cache/**
      - /api/models
      - /api/models/*
      - /api/models/*/*
      - /api/datasets
      - /api/datasets/*
      - /api/datasets/*/*
      - /api/*/*/*/auth-check
      - /api/*/*/*/refs
      - /api/*/*/*/commits/**
      - /api/*/*/*/revision/**
      - /api/*/*/*/tree/**
      - /api/*/*/*/xet-read-token/**
      - /*/*/resolve/**
      - /datasets/*/*/resolve/**
      - /spaces/*/*/resolve/**
      # Old repositories, such as gpt2, also have a name without an owner.
      - /api/*/*/revision/**
      - /api/*/*/tree/**
      - /api/*/*/xet-read-token/**
      - /*/resolve/**
    credential: huggingface
  - name: huggingface file details
    host: huggingface.co:443
    methods: [POST]
    paths: ["/api/models/*/*/paths-info/*", "/api/datasets/*/*/paths-info/*"]
    credential: huggingface
  - name: huggingface inference
    host: router.huggingface.co:443
    methods: [GET, POST]
    credential: huggingface
  # These take a signed URL or a Xet token that the Hub gave the client.
  - {name: huggingface files, host: "*.hf.co:443", methods: [GET, HEAD]}
  - name: huggingface public clones
    host: huggingface.co:443
    git: {repos: ["*/*", "datasets/*/*", "spaces/*/*"]}
  - name: huggingface public lfs batch
    host: huggingface.co:443
    methods: [POST]
    paths: ["/**/*.git/info/lfs/objects/batch"]

credentials:
  huggingface: {secret: "${secret}", as: bearer, env: HF_TOKEN, placeholder: hf_placeholder}

tests:
  - {allow: "HEAD https://huggingface.co/acme/model/resolve/main/a.bin", credential: huggingface}
  - {allow: "GET https://huggingface.co/api/models/acme/model/tree/main", credential: huggingface}
  - allow: GET https://huggingface.co/api/models/acme/model/xet-read-token/main
    credential: huggingface
  - {allow: "POST https://router.huggingface.co/v1/chat/completions", credential: huggingface}
  - {allow: "GET https://cas-server.xethub.hf.co/v1/reconstructions/abcd", credential: null}
  - {allow: "POST https://huggingface.co/acme/model/git-upload-pack", credential: null}
  - deny: GET https://huggingface.co/api/models/acme/model/xet-write-token/main
  - deny: POST https://huggingface.co/api/models/acme/model/commit/main
  - deny: POST https://cas-server.xethub.hf.co/v1/xorbs/default/abcd
  - deny: PUT https://hf-hub-lfs-us-east-1.s3-accelerate.amazonaws.com/repos/ab/cd/abcd
  - deny: PUSH https://huggingface.co/acme/model main
