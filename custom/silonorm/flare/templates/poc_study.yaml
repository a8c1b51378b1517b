# What `silonorm poc` runs unless it is given a study: three sites, each with its own classes of digits.
name: poc
method: {name: bn_scaffold}
model: {name: small_cnn}
rounds: 40
sites: [site-1, site-2, site-3]
federation: {round_timeout: 300}
