<?xml version="1.0"?>
<!-- JWM's settings. Nothing here moves by itself, so an unchanged desktop gives the same picture. -->
<JWM>
  <Tray x="0" y="-1" height="28"><Spacer width="8"/><Programs/><TaskList maxwidth="240"/></Tray>
  <Desktops width="1" height="1"><Background type="solid">#3a5068</Background></Desktops>
  <Group><Option>tiled</Option></Group>
  <WindowStyle>
    <Font>Sans-10:bold</Font>
    <Width>3</Width>
    <Corner>0</Corner>
    <Foreground>#dddddd</Foreground>
    <Background>#606060</Background>
    <Active><Foreground>#ffffff</Foreground><Background>#1f5fa8</Background></Active>
  </WindowStyle>
  <TrayStyle><Font>Sans-10</Font><Foreground>#ffffff</Foreground><Background>#282828</Background></TrayStyle>
  <PopupStyle enabled="false"/>
  <FocusModel>click</FocusModel>
  <MoveMode coordinates="off" mask="4">opaque</MoveMode>
  <ResizeMode coordinates="off">opaque</ResizeMode>
  <Key mask="A" key="Tab">nextstacked</Key>
  <Key mask="A" key="F4">close</Key>
  <Key mask="4" key="Up">maximize</Key>
  <Mouse context="title" button="1">move</Mouse>
  <Mouse context="title" button="11">maximize</Mouse>
  <Mouse context="border" button="1">resize</Mouse>
  <Mouse context="close" button="-1">close</Mouse>
  <Mouse context="maximize" button="-1">maximize</Mouse>
  <Mouse context="minimize" button="-1">minimize</Mouse>
</JWM>
