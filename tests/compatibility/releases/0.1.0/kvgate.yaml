version: 1
aliases:
  gpt-4: sim
keys:
  - name: eve
    hash: sha256:b9848f205d4717ccad05c2f85ca6145b7eb9022cf329c6aa989d7e0969b3b0f6
    requests_per_minute: 10
  - name: bob
    hash: sha256:0ef46b482967affa17f1395f8c1bd85de36be8bd0db6278ff13f0066a197b45c
    max_concurrent: 2
  - name: ann
    hash: sha256:24f35744b8380bc84a7e793f1602ac4d95df12fb62dc9d66e7493e927fa19b06
    models:
    - other
  - name: root
    hash: sha256:3b164c9c8526c8ecd3dd5dad8eb1ae6278c55f7c168ef6f0e159965002d989e8
    role: admin
