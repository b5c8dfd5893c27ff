/* Takes the place of libcap-ng, which virtiofsd names, where the workspace's patch of the `capng`
 * crate does not reach. The file server has no capabilities: none is held, and none can be changed. */
int capng_name_to_capability(const char *name) { return 0; }
int capng_have_capability(int type, unsigned capability) { return 0; }
int capng_get_caps_process(void) { return 0; }
void capng_clear(int set) {}
int capng_update(int action, int type, unsigned capability) { return -1; }
int capng_apply(int set) { return -1; }
