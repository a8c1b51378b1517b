# pip install ./examples/fedprox && silonorm run examples/fedprox/study.yaml
method:
  name: fedprox:FedProx
  mu: 0.1
rounds: 20
simulate:
  sites: 3
