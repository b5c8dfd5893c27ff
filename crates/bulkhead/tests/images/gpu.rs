//! The mapping of a GPU, with a made-up driver. `/dev/zero` stands in for its devices.

use serde_json::Value;

use crate::shop::Shop;
use crate::support::{Host, Ran, each_caller};

const DRIVER: &str = r#"
mkdir -p driver/dev driver/usr/bin driver/usr/lib64; cd driver
for name in ctl -uvm 0 1; do ln -s /dev/zero dev/nvidia$name; done
echo 'int cuDriverGetVersion(int *version) { *version = 12040; return 0; }' |
  cc -shared -Wl,-soname,libcuda.so.1 -xc - -o usr/lib64/libcuda.so.550.1
ln -s libcuda.so.550.1 usr/lib64/libcuda.so.1
for name in libnvidia-ml.so.550.1 libnvidia-ml.so.470.2 libother.so.1; do echo $name > usr/lib64/$name; done
printf '#!/bin/sh\necho made-up smi\n' > usr/bin/nvidia-smi; chmod +x usr/bin/nvidia-smi; cd .."#;

const SPEC: &str = "---
cdiVersion: 0.6.0
kind: nvidia.com/gpu
devices:
- name: 0
  containerEdits:
    deviceNodes: [{path: /dev/nvidia0, hostPath: DRIVER/dev/nvidia0, major: 195}]
- name: \"1\"
  containerEdits:
    env:
    deviceNodes:
    - {path: /dev/dri/renderD128, hostPath: DRIVER/dev/nvidia1}
containerEdits:
  env: [FROM_SPEC=a=b]
  deviceNodes:
  - {path: /dev/nvidiactl, hostPath: DRIVER/dev/nvidiactl}
  hooks:
  - hookName: createContainer
    path: /usr/bin/touch
    args: [touch, hooked, create-symlinks, --link, 'libcuda.so.1::/usr/lib64/libcuda.so']
  mounts:
  - {hostPath: DRIVER/usr/lib64/libcuda.so.550.1, containerPath: /usr/lib64/libcuda.so.550.1, options: [rw]}
  - {hostPath: DRIVER/usr/bin/nvidia-smi, containerPath: /usr/bin/nvidia-smi}
  - {hostPath: /run/made-up/socket, containerPath: /run/made-up/socket}
";

const LOAD: &str = "python3 -c \"import ctypes as c; v = c.c_int(); \
    c.CDLL(\\\"libcuda.so.1\\\").cuDriverGetVersion(c.byref(v)); print(v.value)\"";

fn run(shop: &Shop, host: &Host, flags: &str, script: &str) -> Ran {
    let places = "BULKHEAD_CDI_DIRS=../cdi:../later BULKHEAD_NVIDIA_ROOT=$SHOP/driver";
    shop.sh(host, &format!("{places} $RUN --report ../report.json {flags} -- sh -ec '{script}'"))
}

fn report(host: &Host) -> Value {
    serde_json::from_str(&host.read("../report.json")).unwrap()
}

#[test]
fn a_cdi_spec_gives_devices_libraries_and_variables() {
    let shop = Shop::with(DRIVER);
    let spec = SPEC.replace("DRIVER", shop.path("driver").to_str().unwrap());
    each_caller(|host| {
        host.write("../cdi/nvidia.yaml", format!("\u{feff}{}", spec.replace('\n', "\r\n")));
        host.write("../cdi/net.json", r#"{"kind": "a.test/net", "devices": [{"name": "all"}]}"#);
        shop.import(host, "base");
        let run = |flags: &str, script: &str| run(&shop, host, flags, script);
        let devices = "echo $(find /dev -name \"nvidia*\" -o -name \"render*\" | sort)";
        assert_eq!(run("", devices).clean(), "");
        let plain = report(host);
        assert!(plain["caveats"].is_null());

        for root in ["", "--image base"] {
            let all = format!("{root} --gpu");
            assert_eq!(
                run(&all, devices).clean(),
                "/dev/dri/renderD128 /dev/nvidia0 /dev/nvidiactl"
            );
            let used = "echo x > /dev/nvidia0; head -c 3 /dev/nvidiactl | wc -c; nvidia-smi; \
                test -s $LD_LIBRARY_PATH/libcuda.so; echo $FROM_SPEC";
            assert_eq!(run(&all, used).clean(), "3\nmade-up smi\na=b");
            assert_eq!(report(host)["layers"], plain["layers"]);
            assert!(report(host)["caveats"][0].as_str().unwrap().contains("driver is exposed"));
            run(&all, "echo x > $LD_LIBRARY_PATH/libcuda.so.1").fails("Read-only file system");
        }
        run("--gpu --image base", "test -x /usr/bin/nvidia-smi").clean();
        assert_eq!(run("--gpu", LOAD).clean(), "12040");
        assert!(!host.path("hooked").exists());
        for one in ["0", "nvidia.com/gpu=0"] {
            assert_eq!(
                run(&format!("--gpu-device {one}"), devices).clean(),
                "/dev/nvidia0 /dev/nvidiactl"
            );
        }
        run("--gpu-device 7", "true").refused("there are nvidia.com/gpu=0, nvidia.com/gpu=1");

        let later = r#"{"kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits":
            {"deviceNodes": [{"path": "/dev/nvidia9", "hostPath": "/dev/zero"}]}}]}"#;
        host.write("../later/nvidia.json", later);
        assert_eq!(run("--gpu-device 0", devices).clean(), "/dev/nvidia9");
        for (wrong, expected) in [
            (later.replace("/dev/zero", "/etc/passwd"), "not a character device"),
            (later.replace("/dev/zero", "/dev/made-up"), "does not exist"),
            (later.replace("/dev/nvidia9", "/dev/../etc/a"), "not a plain, absolute path"),
            (later.replace("devices", "others"), "nvidia.json is not a CDI spec"),
            ("[".repeat(10_000), "nvidia.json is not a CDI spec"),
        ] {
            host.write("../later/nvidia.json", wrong);
            run("--gpu", "true").refused(expected);
        }
        run("--gpu --mount ../cdi:rw", "true").refused("the sandbox could change it");
    });
}

#[test]
fn without_a_spec_nvidias_driver_is_found() {
    let shop = Shop::with(DRIVER);
    each_caller(|host| {
        shop.import(host, "base");
        let run = |flags: &str, script: &str| run(&shop, host, flags, script);
        let found = "cd /dev; echo nvidia* $(ls $LD_LIBRARY_PATH) $(nvidia-smi)";
        let rest =
            "nvidia1 nvidiactl libcuda.so.1 libcuda.so.550.1 libnvidia-ml.so.550.1 made-up smi";
        assert_eq!(run("--gpu", found).clean(), format!("nvidia-uvm nvidia0 {rest}"));
        assert_eq!(run("--gpu-device 1 --image base", found).clean(), format!("nvidia-uvm {rest}"));
        assert_eq!(run("--gpu", LOAD).clean(), "12040");
        run("", LOAD).fails("libcuda.so.1");
        run("--gpu-device 2", "true").refused("there are [0, 1]");
        run("--gpu --tier gvisor", "true").refused("the gvisor tier cannot grant a GPU");
        let none = "BULKHEAD_CDI_DIRS=../cdi BULKHEAD_NVIDIA_ROOT=$HOME $RUN --gpu -- true";
        shop.sh(host, none).refused("there is no GPU to grant");
    });
}
