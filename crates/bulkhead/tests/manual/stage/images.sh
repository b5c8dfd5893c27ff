mkdir -p ../tiny/bin; cp /bin/busybox ../tiny/bin
for name in sh cat; do ln -s busybox ../tiny/bin/$name; done
tar -C ../tiny -cf rootfs.tar .
