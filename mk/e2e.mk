# The guest's half of the tests in e2e/.
test-linux soak test-cluster: $(BUILD)/test/guesttool
$(BUILD)/test/guesttool: FORCE
	go build -ldflags='-s -w' -o $@ ./e2e/guesttool
