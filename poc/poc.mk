# POC mode: a FLARE server and three sites on loopback. `make poc` does the six steps in turn.
# POC_ARGS goes to every step, as in: make poc POC_ARGS="--study my_study.yaml --site-configs my_sites"
POC_PORT ?= 8002
POC_WORKSPACE ?= poc/workspace
POC_STEPS := poc-prepare poc-start poc-submit poc-follow poc-fetch poc-stop
POC = $(BIN)/silonorm poc --workspace "$(POC_WORKSPACE)" --port $(POC_PORT) $(POC_ARGS)

.PHONY: poc $(POC_STEPS)

poc: $(INSTALLED)
	$(POC)

$(POC_STEPS): poc-%: $(INSTALLED)
	$(POC) $*
