# A study across real hospitals, with mutual TLS:  nvflare provision -p poc/project.yml -w poc/kits
# Change the names below first. docs/guide/coordinator.md has the whole sequence.
api_version: 3
name: silonorm
description: BatchNorm networks trained across hospitals

participants:
  # The host name that every hospital resolves. It goes into the certificate and into each kit.
  - {name: fl.example.org, type: server, org: coordinator, fed_learn_port: 8002}
  # A study's `sites:` lists these names.
  - {name: hospital-a, type: client, org: hospital_a}
  - {name: hospital-b, type: client, org: hospital_b}
  - {name: hospital-c, type: client, org: hospital_c}
  - {name: admin@example.org, type: admin, org: coordinator, role: project_admin}

# Mutual TLS: each side of a connection checks the other's certificate.
connection_security: mtls

builders:
  - path: nvflare.lighter.impl.workspace.WorkspaceBuilder
  - path: nvflare.lighter.impl.static_file.StaticFileBuilder
    args: {config_folder: config}
  # Adds the files in poc/hospital/ to each hospital's kit, and fits the server's.
  - path: silonorm.flare.kits.KitBuilder
  - path: nvflare.lighter.impl.cert.CertBuilder
  - path: nvflare.lighter.impl.signature.SignatureBuilder
