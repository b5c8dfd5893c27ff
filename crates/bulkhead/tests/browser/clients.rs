//! `browser start`, its clients, its address and its end.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::lab::{Lab, each_lab};
use crate::support::{Host, descendants, eventually};
use crate::web::{ENGINES, Web, client, events, puppeteer};

#[test]
fn playwright_fills_in_a_form_and_downloads_within_the_limit() {
    let web = Web::new();
    each_lab(|lab| {
        let (paper, folder) = (lab.write("paper.txt", "the client's own"), lab.path("got"));
        let url = web.start(lab, "form", "--downloads got --download-limit 1M");
        let script = format!(
            "const browser = await require('playwright-core').chromium.connectOverCDP(url, {{ artifactsDir: {folder:?} }});
            const [page] = browser.contexts()[0].pages();
            await page.goto('https://a.test/form');
            const get = async (id) => (await Promise.all([page.waitForEvent('download'), page.click(id)]))[0];
            assert.equal(fs.statSync(await (await get('#small')).path()).size, 1000);
            assert(await (await get('#large')).failure());
            assert.equal(fs.readdirSync({folder:?}).length, 1);

            await page.getByLabel('Name').fill('Ada Ł');
            await page.getByLabel('Agree').check();
            await page.getByLabel('Paper').setInputFiles({paper:?});
            await page.getByRole('button', {{ name: 'Send' }}).click();
            await page.waitForURL('**/echo');
            console.log(await page.innerText('body'));

            // A context of its own, and a second client at the same time, by the address's HTTP form.
            const other = await require('playwright-core').chromium.connectOverCDP(url.replace('ws', 'http'));
            const tab = await (await other.newContext()).newPage();
            await tab.goto('https://a.test/form');
            await other.close();
            assert.equal(await page.evaluate('6 * 7'), 42);
            await browser.close();"
        );
        let ran = client(&url, &script);
        for part in ["Ada Ł", "name=\"agree\"", "the client's own"] {
            assert!(ran.clean().contains(part), "{ran:?}");
        }
        assert!(events(lab, "form", "request", true).iter().any(|it| it["method"] == "POST"));
        assert!(events(lab, "form", "", false).is_empty());
        lab.sh("form", "head -c 2M /dev/zero >/downloads/more").fails("No space left");
    });
}

#[test]
fn puppeteer_uploads_only_granted_files_and_downloads_to_one_folder() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let (granted, private) =
        (host.write("shared/paper.txt", "granted"), host.write("private.txt", "private"));
    let (shared, elsewhere) = (host.path("shared"), host.folder("elsewhere"));
    for engine in ENGINES {
        host.write(&format!("{engine}/small.txt"), "there before");
        let url = web.start(
            &lab,
            engine,
            &format!("--engine {engine} --mount shared --downloads {engine}"),
        );
        let script = format!(
            "const context = await browser.createBrowserContext({{ downloadBehavior: {{ policy: 'allow', downloadPath: {elsewhere:?} }} }});
            const tab = await context.newPage();
            await tab.goto('https://a.test/form');
            await tab.click('#small');
            while (fs.readdirSync({:?}).length < 2) await new Promise((done) => setTimeout(done, 20));
            await context.close();

            await page.bringToFront();
            await page.goto('https://a.test/form');
            const field = await page.$('[name=paper]');
            for (const path of [{private:?}, {shared:?} + '/../private.txt', '/etc/passwd'])
                assert.match(await refusal(field.uploadFile(path)), /not granted/);
            await field.uploadFile({granted:?});
            await Promise.all([page.waitForNavigation(), page.click('button')]);
            console.log(await page.evaluate('document.body.innerText'));
            assert.notEqual(await refusal(page.goto('file://' + {private:?})), 'not refused');
            await browser.disconnect();",
            host.path(engine)
        );
        let ran = puppeteer(engine, &url, &script);
        assert!(ran.clean().contains("\ngranted"), "{ran:?}");
        assert_eq!(host.read(&format!("{engine}/small.txt")), "there before");
        assert_eq!(host.read(&format!("{engine}/small (1).txt")).len(), 1000);
        assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);

        // Each page's process has the browser's own filter on top of ours.
        let filters = "grep -lE 'type=rendere[r]|isForBrowse[r]' /proc/[0-9]*/cmdline | \
                       sed s/cmdline/status/ | xargs grep -h Seccomp_filters 2>/dev/null | cut -f2 | sort -u";
        let ours: u32 = lab
            .sh(engine, "grep Seccomp_filters /proc/self/status | cut -f2")
            .ok()
            .parse()
            .unwrap();
        eventually("pages are confined", || {
            lab.sh(engine, filters).stdout.trim() == (ours + 1).to_string()
        });

        let second = "console.log(await refusal(require('puppeteer-core').connect(options)));
                      await browser.close()";
        let expected = if engine == "firefox" { "409" } else { "not refused" };
        assert!(puppeteer(engine, &url, second).clean().contains(expected));
        eventually("the sandbox is removed", || lab.state(engine).is_empty());
    }
}

/// The status that the door answers a WebSocket's request with.
fn knock(address: &str, path: &str, headers: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let upgrade = "Upgrade: websocket\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==";
    stream
        .write_all(format!("GET /{path} HTTP/1.1\r\n{headers}\r\n{upgrade}\r\n\r\n").as_bytes())
        .unwrap();
    BufReader::new(stream).lines().next().unwrap().unwrap()[9..12].into()
}

#[test]
fn the_address_serves_only_who_has_its_secret_and_gives_only_the_sandbox() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let url = web.start(&lab, "door", "");
    let (address, secret) = url.strip_prefix("ws://").unwrap().split_once('/').unwrap();
    let port = address.strip_prefix("127.0.0.1:").unwrap();
    let own = format!("Host: {address}");
    let _idle = [(); 100].map(|()| TcpStream::connect(address).unwrap());
    assert_eq!(knock(address, secret, &own), "101");
    for path in ["", "json/version", &secret[1..], &"0".repeat(64)] {
        assert_eq!(knock(address, path, &own), "403", "{path}");
    }
    assert_eq!(knock(address, secret, &format!("{own}\r\nOrigin: https://a.test")), "403");
    assert_eq!(knock(address, secret, &format!("Host: a.test:{port}")), "403");

    assert_eq!(host.outside(&format!("grep -rls {secret} ../state")).stdout, "");
    let dial = format!("curl -sS http://{address}/{secret}/json/version");
    host.run("", &dial).fails("onnect");
    assert!(host.run(&format!("--host-port {port}"), &dial).clean().contains(&url));

    let script = format!(
        "const session = await browser.target().createCDPSession();
        assert.match(await refusal(session.send('Target.sendMessageToTarget', {{ message: '' }})), /Bulkhead refuses/);
        const proxied = await browser.createBrowserContext({{ proxyServer: '127.0.0.1:{}' }});
        assert.match(await refusal((await proxied.newPage()).goto('https://a.test/')), /PROXY_CONNECTION_FAILED/);
        await page.goto('file:///etc/hostname');
        console.log(await page.evaluate('document.body.innerText'));",
        web.second
    );
    assert_eq!(puppeteer("chromium", &url, &script).clean(), "sandbox");
    assert!(web.reached("second").is_empty());
    lab.ask("browser start --name door").refused("there is a sandbox door already");
}

/// The guard and the door of the browsers that were started from `host`.
fn doors(host: &Host) -> Vec<u32> {
    let state = format!("\"{}\"", host.path("../state").display());
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|it| it.file_name().to_string_lossy().parse());
    let line = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut all: Vec<u32> = pids
        .filter(|pid| line(pid).contains("--browser-door") && line(pid).contains(&state))
        .collect();
    all.sort_by_key(|pid| line(pid).len());
    all
}

#[test]
fn the_next_task_sees_nothing_of_the_last_however_that_ended() {
    let (web, host) = (Web::new(), Host::new());
    let lab = Lab(&host);
    let mut copy = 0;
    for (engine, ending) in [
        ("chromium", "door"),
        ("chromium", "guard"),
        ("chromium", "keeper"),
        ("firefox", "door"),
        ("firefox", "rm"),
    ] {
        let url = web.start(&lab, "task", &format!("--engine {engine}"));
        let visits = "for (const _ of [1, 2]) {
            await page.goto('https://a.test/state');
            console.log((await page.evaluate('document.body.innerText')).trim());
        }";
        copy += 1;
        let seen = format!("copy {copy}:\ncopy {copy}: cookie storage database cache worker");
        assert_eq!(puppeteer(engine, &url, visits).clean(), seen);
        // The profile is in memory alone.
        assert_eq!(
            lab.sh(
                "task",
                "ls /run/browser | wc -l; find ~ /tmp /var/tmp -xdev -type f ! -name bulkhead"
            )
            .clean(),
            "1"
        );

        let keeper = lab.running("task")["pid"].as_u64().unwrap() as u32;
        let (inside, [guard, door]) = (descendants(keeper), doors(&host).try_into().unwrap());
        match [("door", door), ("guard", guard), ("keeper", keeper)]
            .iter()
            .find(|it| it.0 == ending)
        {
            Some((_, pid)) => {
                kill_process(Pid::from_raw(*pid as i32).unwrap(), Signal::KILL).unwrap()
            }
            None => _ = lab.ask("rm task").clean(),
        }
        let lives =
            |pid: &u32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| !it.is_empty());
        eventually("nothing is left", || {
            lab.state("task").is_empty() && doors(&host).is_empty() && !inside.iter().any(lives)
        });
    }
    assert_eq!(
        web.text(&lab, "--name task", "/state").clean().trim(),
        format!("copy {}:", copy + 1)
    );
}
