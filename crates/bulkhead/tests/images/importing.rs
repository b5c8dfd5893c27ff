//! Layouts and archives, as other tools write them.

use crate::shop::{IS_APP, Shop, stock};
use crate::support::{Host, each_caller};

#[test]
fn every_form_of_an_image_imports() {
    let shop = Shop::with(
        "skopeo copy -q oci:oci:app docker-archive:saved.tar:example.test/app:1
         skopeo copy -q oci:oci:app oci-archive:layout.tar:app
         skopeo copy -q oci:oci:app oci:alone:any
         gzip -k saved.tar; zstd -q layout.tar; mkdir saved; tar -C saved -xf saved.tar
         cp -r saved linked; chmod u+w linked/manifest.json
         for link in linked/*/layer.tar; do
           sed -i \"s|$(basename $(readlink $link))|${link#*/}|\" linked/manifest.json
         done; grep -q layer.tar linked/manifest.json; tar -C linked -cf linked.tar .
         tar -C alone -cf dotted.tar .
         split -b 300k saved.tar --filter 'printf \"P*M\\030\\2\\0\\0\\0..\"; zstd -c' > frames.zst
         umoci unpack --rootless --image oci:app flat; tar -C flat/rootfs -czf rootfs.tgz .",
    );
    each_caller(|host| {
        let archives = ["saved.tar", "saved.tar.gz", "layout.tar", "layout.tar.zst", "dotted.tar"];
        let forms = archives
            .into_iter()
            .chain(["frames.zst", "linked.tar", "saved", "alone"])
            .map(|it| format!("$SHOP/{it}"));
        for source in forms.chain(["- < $SHOP/saved.tar".into(), "<(cat $SHOP/layout.tar)".into()])
        {
            let script = format!(
                "id=$(bulkhead image import {source} mine:1) && $RUN --image $id {IS_APP} && \
                 bulkhead image rm docker.io/library/mine:1"
            );
            shop.sh(host, &script).clean();
            assert_eq!(stock(host), [0; 4], "{source}");
        }
        let flat = "$RUN --image $(bulkhead image import $SHOP/rootfs.tgz flat)";
        assert_eq!(shop.sh(host, &format!("{flat} -- cat /app/b")).clean(), "one");
        shop.sh(host, flat).refused("a command is needed");
    });
}

#[test]
fn one_of_several_images_is_chosen_by_name() {
    let (shop, host) = (Shop::with(""), Host::new());
    let import = |words: &str| shop.sh(&host, &format!("bulkhead image import $SHOP/oci {words}"));
    import("other").refused("with --select: base, app");
    import("other --select absent").refused("with --select");
    assert_eq!(import("other:base").clean(), shop.import(&host, "base"));
    assert_ne!(import("other --select app").clean(), shop.import(&host, "base"));
}

#[test]
fn what_is_damaged_or_no_image_is_refused_and_nothing_is_kept() {
    let shop = Shop::with(
        r#"largest() { ls -S $1 | head -1; }
        skopeo copy -q oci:oci:base oci:good:a; skopeo copy -q oci:oci:base docker-archive:saved.tar
        for copy in flipped missing linked; do cp -r good $copy; done
        printf x | dd status=none conv=notrunc bs=1 seek=5000 of=$(largest 'flipped/blobs/sha256/*')
        rm $(largest 'missing/blobs/sha256/*')
        ln -sf $PWD/$(largest 'good/blobs/sha256/*') $(largest 'linked/blobs/sha256/*')
        mkdir plain nothing; tar -C plain -xf saved.tar; chmod -R u+w plain
        printf x | dd status=none conv=notrunc bs=1 seek=500000 of=$(largest 'plain/*.tar')
        head -c 600000 saved.tar > short.tar; seq 1000 > text; : > empty; xz -k text"#,
    );
    let host = Host::new();
    for (words, expected) in [
        ("flipped a", "damaged or forged"),
        ("plain a", "damaged or forged"),
        ("missing a", "cannot open blobs/sha256/"),
        ("linked a", "cannot open blobs/sha256/"),
        ("short.tar a", "cut short"),
        ("text a", "as a tar archive"),
        ("text.xz a", "only gzip and zstd"),
        ("empty a", "it is empty"),
        ("nothing a", "has no index.json"),
        ("absent a", "No such file"),
        ("good Upper", "not an image's name"),
        (&format!("good a@sha256:{}", "0".repeat(64)), "not with a digest"),
    ] {
        shop.sh(&host, &format!("bulkhead image import $SHOP/{words}")).refused(expected);
        assert_eq!(stock(&host), [0; 4], "{words}");
    }
    shop.sh(&host, "bulkhead image import $SHOP/good a").clean();
}
