// Firefox switches off more by itself when it is driven remotely, but some of it too late.

// No background traffic.
user_pref("app.normandy.enabled", false);
user_pref("app.shield.optoutstudies.enabled", false);
user_pref("browser.aboutwelcome.enabled", false);
user_pref("browser.newtab.preload", false);
user_pref("browser.newtabpage.enabled", false);
user_pref("browser.newtabpage.activity-stream.feeds.topsites", false);
user_pref("browser.newtabpage.activity-stream.showSponsored", false);
user_pref("browser.region.network.url", "");
user_pref("browser.region.update.enabled", false);
user_pref("browser.safebrowsing.provider.mozilla.updateURL", "");
user_pref("browser.safebrowsing.provider.mozilla.gethashURL", "");
user_pref("browser.startup.page", 0);
user_pref("datareporting.healthreport.uploadEnabled", false);
user_pref("datareporting.policy.dataSubmissionEnabled", false);
user_pref("datareporting.usage.uploadEnabled", false);
user_pref("dom.push.connection.enabled", false);
user_pref("doh-rollout.disable-heuristics", true);
user_pref("extensions.blocklist.enabled", false);
user_pref("media.gmp-manager.updateEnabled", false);
user_pref("media.gmp-manager.url", "data:,");
user_pref("network.captive-portal-service.enabled", false);
user_pref("network.connectivity-service.enabled", false);
user_pref("network.trr.mode", 5);
user_pref("services.settings.server", "data:,#remote-settings-dummy/v1");
user_pref("toolkit.telemetry.enabled", false);

// No traffic that the gateway would only refuse: UDP, and guesses at other names.
user_pref("browser.fixup.alternate.enabled", false);
user_pref("dom.security.https_first", false);
user_pref("network.dns.native_https_query", false);
user_pref("network.http.http3.enable", false);

// Remote driving would relax this.
user_pref("security.fileuri.strict_origin_policy", true);

// Downloads go to one folder, unasked.
user_pref("browser.download.always_ask_before_handling_new_types", false);
user_pref("browser.download.alwaysOpenPanel", false);
user_pref("browser.download.folderList", 2);
user_pref("browser.download.useDownloadDir", true);

// Dates and numbers follow the identity, and its cores are not capped.
user_pref("intl.regional_prefs.use_os_locales", true);
user_pref("dom.maxHardwareConcurrency", 16);
